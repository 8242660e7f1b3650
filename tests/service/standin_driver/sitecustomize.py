"""With this folder on PYTHONPATH, every process finds a driver with GPUs of the sizes in STANDIN_GIB."""

import os

import pynvml

from tests.nvml import nvml_functions

vars(pynvml).update(nvml_functions(*map(float, os.environ["STANDIN_GIB"].split(","))))
