import sys

from backward_twice.adapters.cli import main

sys.exit(main())
