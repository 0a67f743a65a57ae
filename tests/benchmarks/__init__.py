"""Benchmarks of the appliance: python -m tests.benchmarks.NAME"""

from tests.stack.orm import set_up_django

set_up_django()
