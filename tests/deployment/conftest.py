from tests.stack.orm import set_up_django

set_up_django()
