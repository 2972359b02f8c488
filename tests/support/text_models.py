"""Small text models with random weights, made on the spot."""

import warnings

import sentence_transformers
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

WORDS = ["the", "a", "cat", "dog", "sat", "on", "mat", "ran", "this", "example", "is", ".", "query", "user", "system"]
#: Large weights make the results of different texts differ by far more than rounding.
SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
SIZE["initializer_range"] = 0.5
TEMPLATE = "{% for each in messages %}{{ each.role }} {{ each.content }} . {% endfor %}is"


def bert(folder, kind="Model", **config):
    torch.manual_seed(0)
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=32, **SIZE, **config)
    getattr(transformers, f"Bert{kind}")(config).save_pretrained(folder)
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    return folder


def sentence_model(folder, pooling="cls", *, dense=True):
    """Its vectors are far from the mean of its tokens. It has prompts, and a lower limit than its transformer."""
    transformer = modules.Transformer(str(bert(folder.with_name(f".{folder.name}"))), max_seq_length=12)
    parts = [transformer, modules.Pooling(32, pooling), *[modules.Dense(32, 8)] * dense, modules.Normalize()]
    prompts = {"query": "query . ", "document": "this is "}
    model = sentence_transformers.SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="document")
    model.save(str(folder), create_model_card=False)
    return folder


def export_onnx(folder, model):
    class Graph(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model.eval()

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.model(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]

    names, ids = ["input_ids", "attention_mask", "token_type_ids"], torch.tensor([[2, 5, 3], [2, 3, 0]])
    (folder / "onnx").mkdir()
    options = {
        "input_names": names,
        "dynamic_axes": {name: {0: "rows", 1: "tokens"} for name in names},
        "dynamo": False,
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Graph(), (ids, (ids > 0).long(), ids * 0), folder / "onnx/model.onnx", **options)


def word_tokenizer(**options):
    pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"▁{word}": at for at, word in enumerate(WORDS)}, "▁."))
    pieces.pre_tokenizer, pieces.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, **options)


def chat_model(folder, positions=4096, **generation):
    """It never ends a text by itself."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), max_position_embeddings=positions, eos_token_id=None, **SIZE
    )
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    word_tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    return folder
