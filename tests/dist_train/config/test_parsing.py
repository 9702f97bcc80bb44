import pytest

from dist_train.config.parsing import parse, recipes
from dist_train.config.schema import Config
from sharding.errors import UserError


def test_words_override_a_file_and_take_their_keys_types(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("train:\n  epochs: 3\n  learning_rate: 1e-4\ndata.train: 007\nloss:\nrun:\n  dir: no\n")
    config = parse([str(file), "train.epochs=7", "data.val=a=b: [c]", "data.flip=False"])
    assert (config.train.epochs, config.train.learning_rate, config.data.flip) == (7, 1e-4, False)
    assert (config.data.train, config.data.val, config.run.dir) == ("007", "a=b: [c]", "no")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("run:\r\n  dir: größe\r\n".encode(encoding))
    assert parse([str(tmp_path / "c.yaml")]).run.dir == "größe"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs?"),
        ("Train.Epochs=3", "Did you mean train.epochs?"),
        ("--batch-size=3", "Did you mean train.batch_size?"),
        ("train.lr=3", "Did you mean train.learning_rate?"),
        ("loss=se", "Did you mean loss.name"),
        ("train.epochs=many", "train.epochs cannot be 'many'. It should be a valid integer"),
        ("train.learning_rate=nan", "finite"),
        ("loss.gamma=1", "less than 1"),
        ("exposure.k=4096", "less than or equal to 1024"),
        ("missing.yaml", "neither a file, a recipe nor key=value"),
    ],
)
def test_a_mistake_names_its_remedy(word, message):
    with pytest.raises(UserError) as caught:
        parse([word])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  seed: 1\n  epoch: 3\n", "line 3: there is no key train.epoch"),
        ("train:\n  seed: 1\ntrain:\n  seed: 2\n", "line 4: train.seed is already set"),
        ("train:\n\tseed: 1\n", "line 2: found character"),
        ("train:\n  seed: [1]\n", "line 2: expected `key: value`"),
        ("just words\n", "line 1: expected `key: value`"),
    ],
)
def test_a_mistake_in_a_file_names_its_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError) as caught:
        parse([str(tmp_path / "c.yaml")])
    assert f"c.yaml, {message}" in str(caught.value)


def test_recipes_hold_only_what_differs_from_the_defaults():
    assert recipes()
    for name in recipes():
        for section, values in parse([name]):
            default = getattr(Config(), section)
            assert all(getattr(values, key) != getattr(default, key) for key in values.model_fields_set), name
