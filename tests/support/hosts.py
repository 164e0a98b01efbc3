"""Separate hosts on one machine. Each has its own network stack, processes, name and local disk.

They are joined by a bridge in the caller's network namespace, which must be one that nothing else can reach.
"""

import os
import subprocess

from cluster import is_isolated

GATEWAY = "10.77.0.1"


def ip(command, *inside):
    subprocess.run([*inside, "ip", *command.split()], check=True)


def make_bridge():
    assert is_isolated()
    ip("link add bridge type bridge")
    ip(f"address add {GATEWAY}/24 dev bridge")
    ip("link set bridge up")


class Host:
    """On every host, `mount_point` leads to that host's own `disk`."""

    def __init__(self, number, mount_point):
        self.name, self.address = f"host{number}", f"10.77.0.{number + 1}"
        self.disk = mount_point.with_name(f"disk-of-{self.name}")
        for folder in (self.disk, mount_point):
            folder.mkdir(exist_ok=True)
        namespaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        boot = 'hostname "$0" && mount --bind "$1" "$2" && echo && exec sleep infinity'
        self.machine = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-c", boot, self.name, self.disk, mount_point],
            stdout=subprocess.PIPE,
        )
        assert self.machine.stdout.readline()
        own = f"/proc/{self.machine.pid}/ns"
        files = {"net": "net", "uts": "uts", "mount": "mnt", "pid": "pid_for_children"}
        self.inside = ["nsenter", *(f"--{flag}={own}/{file}" for flag, file in files.items())]
        ip(f"link add {self.name} type veth peer name eth0 netns {self.machine.pid}")
        ip(f"link set {self.name} master bridge up")
        for command in ("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            ip(command, *self.inside)

    def start(self, *command):
        with (self.disk.parent / f"{self.name}.log").open("a") as log:
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
            return subprocess.Popen(
                [*self.inside, *map(str, command)], stdout=log, stderr=log, env=environment
            )

    @property
    def log(self):
        return (self.disk.parent / f"{self.name}.log").read_text()[-4000:]

    def lose(self):
        """Ends all of its processes at once."""
        self.machine.kill()
        self.machine.wait()
