import sys

from fractalbench.harness.cli import main

sys.exit(main())
