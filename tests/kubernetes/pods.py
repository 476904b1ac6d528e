"""Runs the chart's pods as a kubelet would, but from this machine's files and not from an image.

A pod has namespaces of its own for its network, mounts, processes and IPC. A firewall admits to it
only what the chart's network policies allow.
"""

import base64
import contextlib
import itertools
import os
import re
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import psutil

from tests.chaos.network import GATEWAY, run
from tests.e2e.processes import Command
from tests.kubernetes.chart import named, template_of
from tests.support import eventually, kvfabric

START_S = 600


def selects(selector, labels):
    is_each_in = (labels.get(e["key"]) in e["values"] for e in selector.get("matchExpressions", ()))
    return selector.get("matchLabels", {}).items() <= labels.items() and all(is_each_in)


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), text)


class Pod(Command):
    def __init__(self, cluster, component, name, node):
        template = template_of(cluster.objects, component)
        self.name, self.node, self.host = name, node, cluster.network.host()
        self.labels, self._spec = template["metadata"]["labels"], template["spec"]
        (self._container,) = self._spec["containers"]

        fields = {"status.podIP": self.host.address, "metadata.name": name}
        variables = cluster.service_links()
        for each in self._container["env"]:
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            variables[each["name"]] = fields[field] if field else expand(each["value"], variables)
        command = [
            expand(w, variables) for w in self._container["command"] + self._container["args"]
        ]

        apart = ["--mount"] + ["--ipc"] * (not self._spec.get("hostIPC"))
        apart += ["--pid", "--kill-child", "--mount-proc"] * (not self._spec.get("hostPID"))
        script = " && ".join([*self._mounts(cluster), 'exec "$@"'])
        program = [*self.host.prefix, "unshare", *apart, "sh", "-c", script, "sh"]
        super().__init__(*command, program=program, env=variables)
        self._variables = variables

    def _mounts(self, cluster):
        yield f"mount --bind {cluster.hosts} /etc/hosts"
        yield "mount -t tmpfs none /run && mount -t tmpfs none /var/cache"
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self._container["volumeMounts"]:
            source = shlex.quote(str(cluster.folder_of(volumes[mount["name"]], self)))
            path, mode = mount["mountPath"], "ro" if mount.get("readOnly") else "rw"
            yield f"mkdir -p {path} && mount --bind -o {mode} {source} {path}"

    @property
    def main_process(self):
        started = psutil.Process(self.process.pid)
        return started if self._spec.get("hostPID") else started.children()[0]

    def passes(self, kind):
        """Run the startup, liveness or readiness probe once."""
        assert self.process.poll() is None, self.output()
        probe = self._container.get(f"{kind}Probe")
        if probe is None:
            return True
        if "exec" in probe:
            return self._execute(probe["exec"]["command"])
        action = probe.get("httpGet") or probe["tcpSocket"]
        ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
        address = self.host.address, ports[action["port"]]
        with contextlib.suppress(OSError, httpx.TransportError):
            if "path" not in action:
                socket.create_connection(address, 2).close()
                return True
            url = "http://{}:{}{}".format(*address, action["path"])
            return httpx.get(url, trust_env=False).is_success
        return False

    def _execute(self, command):
        inside = ["nsenter", f"--target={self.main_process.pid}", "--mount", "--net"]
        variables = os.environ | self._variables
        return not subprocess.run(
            [*inside, *command], env=variables, capture_output=True
        ).returncode

    def open_ports(self):
        """List the TCP ports at which another pod could try to reach this one."""
        listing = subprocess.check_output([*self.host.prefix, "ss", "-Hltn"], text=True)
        addresses = (line.split()[3].rpartition(":") for line in listing.splitlines())
        return {int(port) for host, _, port in addresses if not host.startswith("127.")}

    def terminate(self):
        self.main_process.send_signal(signal.SIGTERM)
        return self.process.wait(self._spec["terminationGracePeriodSeconds"])


class Cluster(contextlib.ExitStack):
    def __init__(self, objects, network, folder):
        super().__init__()
        self.objects, self.network, self._folder = objects, network, folder
        self.pods, self._numbers = [], itertools.count()
        self.hosts = folder / "hosts"
        self.hosts.touch()

    def _of_kind(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def service_links(self):
        """The chart turns these off for its own pods, but a user's pods have them."""
        variables = {"PATH": os.pathsep.join([os.environ.get("VLLM_BIN", ""), os.environ["PATH"]])}
        for service in self._of_kind("Service"):
            prefix = service["metadata"]["name"].upper().replace("-", "_")
            port = service["spec"]["ports"][0]["port"]
            variables[f"{prefix}_PORT"] = f"tcp://10.96.0.7:{port}"
            variables[f"{prefix}_SERVICE_HOST"] = "10.96.0.7"
        return variables

    def folder_of(self, volume, pod):
        folder = self._folder / (pod.name if "emptyDir" in volume else "") / volume["name"]
        if "hostPath" in volume:
            folder = self._folder / pod.node / volume["hostPath"]["path"].lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        if "secret" in volume:
            secret = named(self.objects, "Secret", volume["secret"]["secretName"])
            for key, value in secret["data"].items():
                if not (folder / key).exists():
                    (folder / key).write_bytes(base64.b64decode(value))
        return folder

    def admin_key(self):
        """What `kvfabric key` prints in a router's pod."""
        (secret,) = self._of_kind("Secret")
        (value,) = secret["data"].values()
        done = kvfabric("key", env={"KVFABRIC_SECRET": base64.b64decode(value).decode()})
        return done.stdout.strip()

    def start(self, component, node="node-0"):
        """Nodes differ only in their hostPath volumes."""
        name = f"kvfabric-{component}-{next(self._numbers)}"
        pod = self.enter_context(Pod(self, component, name, node))
        self.callback(pod.process.kill)
        self.pods.append(pod)
        self._reconcile()
        return pod

    def delete(self, pod):
        status = pod.terminate()
        self.pods.remove(pod)
        self._reconcile()
        return status

    def wait_until_ready(self):
        for pod, kind in itertools.product(self.pods, ("startup", "readiness", "liveness")):
            eventually(lambda pod=pod, kind=kind: pod.passes(kind), START_S)

    def _reconcile(self):
        lines = ["127.0.0.1 localhost"]
        for service in self._of_kind("Service"):
            if service["spec"].get("publishNotReadyAddresses"):
                name = f"{service['metadata']['name']}.default.svc"
                behind = self._selected({"matchLabels": service["spec"]["selector"]})
                lines += [f"{pod.host.address} {name}" for pod in behind]
        self.hosts.write_text("\n".join(lines) + "\n")
        for pod in self.pods:
            self._set_firewall(pod)

    def _selected(self, selector):
        return [pod for pod in self.pods if selects(selector, pod.labels)]

    def allowed(self, pod):
        """Yield each range of ports that a policy opens, with who may reach it. None is anyone."""
        for policy in (each["spec"] for each in self._of_kind("NetworkPolicy")):
            for rule in policy["ingress"] if selects(policy["podSelector"], pod.labels) else ():
                peers = [
                    p for each in rule.get("from", ()) for p in self._selected(each["podSelector"])
                ]
                for ports in rule["ports"]:
                    span = range(ports["port"], ports.get("endPort", ports["port"]) + 1)
                    yield span, peers if "from" in rule else None

    def _set_firewall(self, pod):
        # A kubelet's probes come from the node, which no policy keeps out.
        rules = ["iif lo", "ct state established", f"ip saddr {GATEWAY}"]
        for ports, peers in self.allowed(pod):
            sources = [""] if peers is None else [f"ip saddr {peer.host.address}" for peer in peers]
            rules += [f"{source} tcp dport {ports[0]}-{ports[-1]}" for source in sources]
        chain = "".join(f"{rule} accept\n" for rule in rules)
        file = Path(self._folder, "rules")
        head = "type filter hook input priority 0; policy drop;"
        file.write_text(
            f"flush ruleset\ntable inet pod {{\nchain incoming {{\n{head}\n{chain}}}\n}}\n"
        )
        run(f"ip netns exec {pod.host.name} nft -f {file}")
