"""Rendering the chart."""

import json
import subprocess
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/kvfabric"
EXAMPLES = sorted(CHART.glob("examples/*.yaml"))


def run(*command, text=""):
    return subprocess.run([*map(str, command)], input=text, capture_output=True, text=True)


def render(*files, **values):
    """Returns the objects of the release `kvfabric`, with `values` over those of the files."""
    flags = [f"--values={file}" for file in (*files, "-")]
    done = run("helm", "template", "kvfabric", CHART, *flags, text=json.dumps(values))
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def template_of(objects, component):
    kind = "DaemonSet" if component == "cache" else "Deployment"
    return named(objects, kind, f"kvfabric-{component}")["spec"]["template"]


def named(objects, kind, name):
    (found,) = (
        each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name)
    )
    return found
