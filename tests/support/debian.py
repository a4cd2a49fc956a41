"""Debian's packages, unpacked into a folder of their own. Nothing is installed, so it takes no root."""

import getpass
import os
import re
import shutil
import subprocess
import zlib


def unpacked(folder, packages, *, architecture="amd64", kernel=None):
    """The root of a tree with `packages` and all that they depend on. It is kept in `folder` for next time.

    A `kernel` comes without its dependencies, which only make an initramfs.
    """
    folder /= f"{zlib.crc32(repr((packages, architecture, kernel)).encode()):08x}"
    root = folder / "root"
    if not (done := folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        _unpack(_download(folder / "apt", packages, architecture, kernel), root)
        shutil.rmtree(folder / "apt")
        done.touch()
    return root


def _download(folder, packages, architecture, kernel):
    """With lists of its own and an empty status, apt names every dependency."""
    lists, archives = folder / "lists", folder / "archives"
    for each in lists / "partial", archives:
        each.mkdir(parents=True)
    settings = {"Dir::State::lists": lists, "Dir::State::status": os.devnull, "Dir::Cache": folder}
    settings |= {"APT::Sandbox::User": getpass.getuser(), "APT::Install-Recommends": "false"}
    settings |= {"APT::Architecture": architecture, "APT::Architectures": architecture}
    options = [f"-o{name}={value}" for name, value in settings.items()]
    output("apt-get", *options, "update")
    plan = output("apt-get", *options, "--simulate", "install", *packages).decode()
    wanted = re.findall(r"^Inst (\S+)", plan, re.M)
    if kernel:
        needs = output("apt-cache", *options, "depends", kernel).decode()
        wanted += re.findall(r"Depends: (linux-image\S+)", needs) or [kernel]
    output("apt-get", *options, "download", *wanted, cwd=archives)
    return sorted(archives.glob("*.deb"))


def _unpack(archives, root):
    for name in "bin", "sbin", "lib", "lib64":
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    for archive in archives:
        files = output("dpkg-deb", "--fsys-tarfile", archive)
        output("tar", "--extract", "--keep-directory-symlink", "--directory", root, input=files)


def output(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, timeout=900, **options)
    assert done.returncode == 0, f"{words[0]} failed: {done.stderr.decode()}"
    return done.stdout
