import sys

from fp8mm._cli import main

sys.exit(main())
