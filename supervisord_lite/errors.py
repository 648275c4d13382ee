"""Errors that are shown as one message, never as a traceback, with the exit code for each."""


class UserError(Exception):
    exit_code = 1


class UsageError(UserError):
    exit_code = 2


class Unreachable(UserError):
    exit_code = 4


class ConfigError(UserError):
    exit_code = 78


def missing_extra(feature: str, extra: str) -> ConfigError:
    return ConfigError(
        f"{feature} needs the '{extra}' extra: in the project's folder, run "
        f"pip install '.[{extra}]'"
    )
