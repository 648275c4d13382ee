"""`python -m supervisord_lite.jobs.grant UID:GID…` lets those users into the file at $SV_JOBS_URL.

A root daemon runs it for its workers that have a `user`, who could not make the file or its two
companions in a folder of root's. As they cannot delete them there either, the files stay.
"""

import os
import stat
import struct
import sys
from collections.abc import Sequence
from contextlib import closing

from supervisord_lite.errors import UserError
from supervisord_lite.jobs.location import database_at, resolve
from supervisord_lite.jobs.rights import Account, is_shared, keeper

_ACL = "system.posix_acl_access"
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20
_NOBODY_NAMED = 0xFFFFFFFF


def grant(path: str, accounts: Sequence[Account]) -> None:
    accounts = sorted({account for account in accounts if account.uid != 0})
    folder = os.path.dirname(path)
    if not accounts or keeper(folder) or is_shared(folder):
        return  # somebody has decided who may use that folder
    if not os.path.lexists(path) or not os.lstat(path).st_size:
        with closing(database_at(path)) as database:
            database.query("SELECT 1")  # the first use needs to write in the folder
    open_folder = bool(os.stat(folder).st_mode & 0o022)
    for suffix in ("", "-wal", "-shm"):
        flags = os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(path + suffix, flags, 0o600)
        try:
            _hand_over(path + suffix, descriptor, accounts, planted=open_folder)
        finally:
            os.close(descriptor)


def _hand_over(path: str, descriptor: int, accounts: Sequence[Account], *, planted: bool) -> None:
    found = os.fstat(descriptor)
    uids = {account.uid for account in accounts}
    if not stat.S_ISREG(found.st_mode) or found.st_nlink != 1:
        raise UserError(f"{path} is not a plain file with one name")
    if planted and found.st_uid not in {0, *uids}:
        raise UserError(f"{path} belongs to uid {found.st_uid}, who runs no worker")
    owner = found.st_uid
    if owner not in uids:
        os.fchown(descriptor, *accounts[0])
        owner = accounts[0].uid
    os.fchmod(descriptor, 0o600)  # which also mutes an earlier access list
    if others := sorted(uids - {owner}):
        entries = [
            (_OWNER, 6, _NOBODY_NAMED),
            *((_USER, 6, uid) for uid in others),
            (_GROUP, 0, _NOBODY_NAMED),
            (_MASK, 6, _NOBODY_NAMED),
            (_OTHERS, 0, _NOBODY_NAMED),
        ]
        packed = b"".join(struct.pack("<HHI", *entry) for entry in entries)
        os.setxattr(descriptor, _ACL, struct.pack("<I", 2) + packed)


def main(arguments: Sequence[str]) -> None:
    try:
        if (url := resolve(None)).startswith("/"):
            grant(url, [Account(*map(int, each.split(":"))) for each in arguments])
    except (UserError, OSError) as error:
        sys.exit(f"cannot let the workers' users into the jobs database: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
