"""Hugging Face's models and timm's against PyTorch itself. These tests download three models."""

import csv
import subprocess
import sys

import numpy as np
import pytest

import beamfed as bf

torch = pytest.importorskip("torch", reason="PyTorch's tests run with: make test-torch")
peft, timm, transformers = map(pytest.importorskip, ("peft", "timm", "transformers"))
F = torch.nn.functional

RATE = 0.1
ROUNDING = 2e-6  # float32 cannot hold a running variance in the thousands to within 1e-4
LINES = ["To be, or not to be, that is the question", "Out, damned spot!", "Et tu, Brute?"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def with_lora(model, task, **settings):
    """Both of its matrices start at random, so that each has a gradient."""
    config = peft.LoraConfig(task_type=task, r=4, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).train()


def tokenized(name, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **settings)
    return dict(tokenizer(LINES, padding=True, return_tensors="np"))


def check_one_step(module, columns, loss_of, out, **reading):
    """A round of one client that takes one step, beside that step in PyTorch."""
    owners = np.zeros(len(next(iter(columns.values()))), int)
    data = bf.load({**columns, "owner": owners}, client="owner", **reading)
    algorithm = bf.fedsgd(bf.from_torch(module), client=bf.sgd(RATE))
    run = bf.train(algorithm, data, rounds=1, eval_every=0, out=out)
    trained = {n: w for n, w in module.named_parameters() if w.requires_grad}
    before = {name: weight.detach().clone() for name, weight in trained.items()}
    loss = loss_of(**{name: torch.tensor(column) for name, column in columns.items()})
    loss.backward()
    torch.optim.SGD(trained.values(), RATE).step()

    assert run.history[0]["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
    found = bf.to_state_dict(run.weights)
    torch.testing.assert_close(
        found, dict(module.state_dict()), rtol=ROUNDING, atol=1e-4, check_dtype=False
    )
    assert max((found[name] - old).abs().max() for name, old in before.items()) > 2e-3
    module.load_state_dict(found, strict=True)
    return run


def test_distilgpt2_with_lora(tmp_path):
    name, rates = "distilbert/distilgpt2", ("attn_pdrop", "embd_pdrop", "resid_pdrop")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **dict.fromkeys(rates, 0.0))
    module = with_lora(model, "CAUSAL_LM", fan_in_fan_out=True)

    def loss_of(input_ids, attention_mask):
        labels = input_ids.masked_fill(attention_mask == 0, -100)
        return module(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss

    columns = tokenized(name, pad_token="<|endoftext|>")
    run = check_one_step(module, columns, loss_of, tmp_path, task="next-token")
    assert all("lora" in name for name in run.state["weights"])


def test_minilm_with_lora(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=3, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    module, columns = with_lora(model, "SEQ_CLS"), {**tokenized(name), "labels": np.arange(3)}
    columns["token_type_ids"][:, 3:] = 1  # which PEFT's own forward does not name
    run = check_one_step(module, columns, lambda **c: module(**c).loss, tmp_path, label="labels")

    one = {name: column[1:2] for name, column in columns.items() if name != "labels"}
    with torch.no_grad():
        expected = module.eval()(**{n: torch.tensor(x) for n, x in one.items()}).logits.softmax(1)
    found = run.predict(bf.load(one))["probability"].to_pylist()
    assert found == pytest.approx([expected.max().item()], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "seed"),
    [
        ("vit_tiny_patch16_224", {"img_size": 64, "depth": 2}, 0),
        ("resnet18.a1_in1k", {"pretrained": True}, 4),
        ("mobilenetv3_small_050", {}, 0),
    ],
)
def test_timm(name, settings, seed, tmp_path):
    module = timm.create_model(name, num_classes=4, **settings).double()
    # On many random pictures, some unit is within rounding of a ReLU's corner. A float32 step, even
    # PyTorch's own, is then over 1e-4 from the exact one. Each model's seed avoids that.
    pictures = np.random.default_rng(seed).integers(0, 256, (8, 64, 64, 3), np.uint8)

    def loss_of(picture, kind):
        return F.cross_entropy(module(picture.permute(0, 3, 1, 2).double() / 255), kind)

    columns = {"picture": pictures, "kind": np.arange(8) % 4}
    check_one_step(module, columns, loss_of, tmp_path, label="kind")


def test_a_run_is_used_with_no_pytorch(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True,
    )  # fmt: skip
    module = transformers.LlamaForCausalLM(config)
    ids = np.random.default_rng(0).integers(0, 20, (3, 6))
    check_one_step(
        module,
        {"input_ids": ids},
        lambda input_ids: module(input_ids=input_ids, labels=input_ids).loss,
        tmp_path / "run",
        task="next-token",
    )
    np.savez(tmp_path / "ids.npz", input_ids=ids)
    program = (
        "import sys; sys.modules['torch'] = None; import beamfed as bf; "
        "print(bf.evaluate(sys.argv[1], bf.load(sys.argv[2]))['loss'])"
    )
    words = [sys.executable, "-c", program, tmp_path / "run", tmp_path / "ids.npz"]
    expected = module(input_ids=torch.tensor(ids), labels=torch.tensor(ids)).loss.item()
    assert float(subprocess.check_output(words)) == pytest.approx(expected, abs=1e-4)


def test_the_lora_pipeline(test_data, tmp_path):
    from pipelines import finetune_lora

    # A quick form: a few lines of each of eleven speakers, two of whom are held out.
    texts = finetune_lora.speeches(test_data / "shakespeare")
    speakers = [name for name, text in texts.items() if len(text) > 2000][:11]
    with (tmp_path / "play.csv").open("w", newline="") as file:
        rows = [(name, texts[name][:330]) for name in speakers]
        csv.writer(file).writerows([("character", "dialogue"), *rows])
    out, adapter = tmp_path / "run", tmp_path / "adapter"
    flags = "--out", out, "--adapter", adapter, "--rounds", 3, "--cohort", 2
    found = finetune_lora.main(list(map(str, (tmp_path, *flags))))
    assert found["after"] < 0.98 * found["before"]

    base = transformers.AutoModelForCausalLM.from_pretrained(finetune_lora.MODEL)
    tuned = peft.PeftModel.from_pretrained(base, adapter)
    _, held_out = finetune_lora.rows_of(tmp_path)
    assert finetune_lora.perplexity(tuned, held_out) == pytest.approx(found["after"], rel=1e-3)

    # All but these files is from the three rounds and the state before them.
    once = {"frozen.tfrecord", "model.npz", "plan.tfrecord"}
    sizes = [
        path.stat().st_size for path in out.rglob("*") if path.is_file() and path.name not in once
    ]
    assert sum(sizes) / 3 < 5 * (adapter / "adapter_model.safetensors").stat().st_size
