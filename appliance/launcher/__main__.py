"""`python -m appliance.launcher`: the commands of manage.py, on the packages already installed."""

import sys

from appliance.launcher.cli import main

sys.exit(main())
