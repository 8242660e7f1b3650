"""Identifies one LoRA file, so that every stage and rank applies the same one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoraFile:
    name: str  # the LoRA's, which a file for each of two experts may share
    label: str  # this file's name in `effective` and in messages
    path: str
    expert: str = "high"
    peft_config: str | None = None  # the text of its adapter_config.json
    # The rest is known only for a file of `lora_dir`. A stage refuses any other bytes at `path`.
    sha256: str | None = None
    values: int = 0  # how many numbers it holds
    text_values: int = 0  # those of them that are for text encoders
