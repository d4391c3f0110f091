"""Whether the user's own code has changed. The data's fingerprint is `PreparedData.fingerprint`."""

from jepaflow.configs.own_code import own_code_files
from jepaflow.configs.schema import Config
from jepaflow.tasks.data.hashing import digest_of, name_of


def fingerprint_code(config: Config) -> str:
    return name_of([digest_of(path) for path in own_code_files(config)])
