import sys

from npu_ops.cli import main

sys.exit(main())
