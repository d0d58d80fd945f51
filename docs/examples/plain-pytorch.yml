# A vendor's own code, here the example beside this file. Run it from the top of the checkout.
submitter: local
problem: tiny
system:
  name: this-machine
  label: plain
implementation:
  command: [.venv/bin/python, docs/examples/plain_pytorch/train.py]
  source: docs/examples/plain_pytorch
