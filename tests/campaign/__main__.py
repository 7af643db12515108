import sys

from tests.campaign.command import main

sys.exit(main())
