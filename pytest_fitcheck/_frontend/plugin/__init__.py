"""The hooks behind ``pytest_fitcheck.plugin``. PYTEST_DONT_REWRITE"""
