"""The process behind `Service`: `serve run` on a Ray cluster of its own, ending if start-up fails."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import ray
from ray import serve
from ray.serve.scripts import cli

from deployments.ingress.health import last_error


def main(config: str, failure_file: str, init_options: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    parent = os.getppid()
    ray.init(namespace="serve", **json.loads(init_options))
    try:
        cli.main(["run", config, "--non-blocking"], standalone_mode=False)
        started = False
        while os.getppid() == parent:
            time.sleep(0.5)
            if started:
                continue
            applications = serve.status().applications.values()
            started = bool(applications) and all(a.status == "RUNNING" for a in applications)
            for application in applications:
                if application.status == "DEPLOY_FAILED":
                    stages = [
                        d.message for d in application.deployments.values() if d.status == "DEPLOY_FAILED"
                    ]
                    Path(failure_file).write_text(last_error((stages or [application.message])[0]))
    except KeyboardInterrupt:
        pass
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
