from transformers import AutoTokenizer, T5Config, T5EncoderModel

from models import demo


def t5_parts():
    """A tokenizer and an encoder 32 wide, by their names in a pipeline."""
    config = T5Config(vocab_size=39, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    return {
        "tokenizer": AutoTokenizer.from_pretrained(demo.FOLDER / "tokenizer"),
        "text_encoder": T5EncoderModel(config),
    }
