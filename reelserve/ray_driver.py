"""The Ray driver that `launch.Service` starts as a subprocess.

It starts a Ray cluster, deploys the config, and runs until it is interrupted or its parent exits. If a
deployment fails to start, it writes the cause to `failure_file`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import ray

from deployments.backends.ray_serve import cause_in_log
from deployments.runtime.ray_private import applications, serve_run


def main(config: str, failure_file: str, init_options: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    parent = os.getppid()
    ray.init(namespace="serve", **json.loads(init_options))
    try:
        serve_run(config)
        started = False
        while os.getppid() == parent:
            time.sleep(0.5)
            if started:
                continue
            apps = applications().values()
            started = bool(apps) and all(app["status"] == "RUNNING" for app in apps)
            for app in apps:
                for failed in (*app["deployments"].values(), app):
                    if failed["status"] == "DEPLOY_FAILED":
                        Path(failure_file).write_text(cause_in_log(failed["message"]))
                        break
    except KeyboardInterrupt:
        pass
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
