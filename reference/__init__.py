"""The frozen workload. Its interface is the job protocol: `python -m fractalbench.reference`."""
