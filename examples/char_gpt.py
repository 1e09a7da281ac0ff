"""Train a character-level GPT from scratch, save it, load it again and sample from it with a KV cache."""

import argparse
from pathlib import Path

import budwood as bw
from budwood import nn

TIMES_TABLE = "".join(f"{a} times {b} is {a * b}.\n" for a in range(2, 10) for b in range(2, 10))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: bw.Tensor, batch: nn.Batch, cache: nn.KVCache | None, layer: int) -> bw.Tensor:
        x = x + self.attention.step(self.norm(x), batch, cache, layer)
        return x + self.mlp(x)


class CharGPT(nn.Module):
    """`vocab_size`, `kv_spec` and `forward_step` are all that `bw.generate` asks of a model."""

    def __init__(self, shape: bw.ModelMetadata) -> None:
        super().__init__()
        width = shape.embedding_dim
        self.vocab_size = shape.vocab_size
        self.context_length = shape.block_size
        self.kv_spec = nn.KVSpec(shape.num_layers, shape.num_heads, width // shape.num_heads)
        self.tokens = nn.Embedding(shape.vocab_size, width)
        self.positions = nn.Embedding(shape.block_size, width)
        self.blocks = nn.ModuleList(Block(width, shape.num_heads) for _ in range(shape.num_layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, shape.vocab_size))

    def forward_step(self, batch: nn.Batch, cache: nn.KVCache | None = None) -> bw.Tensor:
        x = nn.embed_tokens(self.tokens, batch) + nn.embed_positions(self.positions, batch)
        for layer, block in enumerate(self.blocks):
            x = block(x, batch, cache, layer)
        return self.head.forward(nn.select_logit_rows(x, batch))


def train(model: CharGPT, ids: bw.Tensor, steps: int, batch_size: int = 8) -> None:
    optimizer = bw.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = bw.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        starts = bw.randint(len(ids) - model.context_length, (batch_size, 1))
        windows = ids[starts + bw.arange(model.context_length + 1)]
        logits = model.forward_step(nn.Batch(windows[:, :-1].tolist()))
        loss = nn.functional.cross_entropy(logits, windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def sample(path: Path, prompt: str) -> str:
    saved = bw.load(path)
    assert saved.model_metadata is not None
    model = CharGPT(saved.model_metadata).eval()
    model.load_state_dict(saved)
    alphabet = saved.metadata["alphabet"]
    config = bw.GenerateConfig(strategy=bw.SamplingStrategy.top_k(3), seed=0)
    result = bw.generate(model, [alphabet.index(character) for character in prompt], config)
    return prompt + "".join(alphabet[token] for token in result.token_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from (default: the times table)")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", type=Path, default=Path("char_gpt.safetensors"))
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig") if args.text else TIMES_TABLE
    alphabet = "".join(sorted(set(text)))
    shape = bw.ModelMetadata(
        "char-gpt", len(alphabet), embedding_dim=64, num_layers=2, num_heads=4, block_size=64
    )
    if len(text) <= shape.block_size:
        parser.error(f"the text must be longer than {shape.block_size} characters")

    bw.manual_seed(0)
    model = CharGPT(shape)
    train(model, bw.tensor([alphabet.index(character) for character in text]), args.steps)
    bw.save(model.state_dict(), args.out, metadata={"alphabet": alphabet}, model_metadata=shape)
    print(sample(args.out, text[:8]))


if __name__ == "__main__":
    main()
