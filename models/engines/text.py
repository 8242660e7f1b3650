"""The text encoder's engine: it turns a batch's prompts and negative prompts into embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from models.engines.base import Engine
from models.families.common.text import truncation_warning
from models.families.protocol import Encoding, Family, Prompt, TextStage
from models.inputs import Inputs
from models.loading.options import LoadOptions
from models.optimize.lora.adapters import LoraAdapters
from models.out_of_memory import clear_frames
from models.parallel.mesh import Mesh
from models.spec import Spec
from models.tensors import Tensors, pack_all, require_finite
from models.wire import EncodedText, Notes


class TextEngine(Engine[TextStage]):
    def __init__(self, family: Family, options: LoadOptions) -> None:
        super().__init__("text_encoder", family, family.load_text, options, Mesh())
        self._cached_negatives: dict[Prompt, Encoding] = {}
        if options.cache_negative:
            default = self.card.defaults.get("negative_prompt") or ""
            prompts = [
                Prompt(default, True, task)
                for task in self.card.tasks
                if not (self.card.text_sees_inputs and self.card.inputs_of(task).roles)
            ]
            with self.running():
                encodings = self._encode(prompts) if prompts else {}
                # In host memory, so that an idle stage holds nothing on the GPU but its weights.
                self._cached_negatives = {
                    p: replace(e, tensors=_on_host(e.tensors)) for p, e in encodings.items()
                }
            del encodings
            self.release()

    def adapt(self) -> None:
        self._adapters = LoraAdapters(self.loader, self.family, self.name)

    def release(self) -> None:
        self._adapters.release()
        super().release()

    def end_request(self) -> None:
        self._adapters.end_request()
        super().end_request()

    def encode(self, specs: Sequence[Spec], inputs: Sequence[Inputs] = ()) -> EncodedText:
        """`inputs` has an entry for each spec or none, and is read only if the card says so."""
        self.offloader.begin_request(specs[0], len(specs))
        self.reset_peak_memory()
        try:
            return self._encode_request(specs, inputs if self.card.text_sees_inputs else ())
        except BaseException as error:
            clear_frames(error)
            raise
        finally:
            self.end_request()

    def _encode_request(self, specs: Sequence[Spec], inputs: Sequence[Inputs]) -> EncodedText:
        items = list(zip_longest(specs, inputs))
        prompts = [Prompt(spec.prompt, False, spec.task, seen) for spec, seen in items]
        negatives = [
            Prompt(spec.negative_prompt or "", True, spec.task, seen)
            for spec, seen in items
            if self.card.guided(spec)
        ]
        with self.measured("text_encode") as trace:
            self._adapters.select(specs[0])
            cached = {} if specs[0].lora else self._cached_negatives  # a LoRA may change the encoder
            found = cached | self._encode([p for p in dict.fromkeys(prompts + negatives) if p not in cached])
            packed = {prompt: pack_all(found[prompt].tensors) for prompt in {*prompts, *negatives}}
        notes = []
        for index, prompt in enumerate(prompts):
            used = [prompt, *negatives[index : index + 1]]
            warnings = [truncation_warning(p, cut) for p in used if (cut := found[p].cut)]
            warnings += self._adapters.warnings()
            notes.append(Notes(warnings, ["fixed_negative_embedding"] if used[-1] in cached else []))
        weights = self.loader.weights_digest()
        return EncodedText(
            [packed[p] for p in prompts], [packed[p] for p in negatives], notes, trace, weights
        )

    def _encode(self, prompts: list[Prompt]) -> dict[Prompt, Encoding]:
        encodings = self.stage.encode(prompts)
        require_finite("the text encoder", *(t for e in encodings for t in e.tensors.values()))
        return dict(zip(prompts, encodings, strict=True))


def _on_host(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
