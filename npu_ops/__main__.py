"""Lets `python -m npu_ops` run the commands."""

import sys

from npu_ops.cli import main

sys.exit(main())
