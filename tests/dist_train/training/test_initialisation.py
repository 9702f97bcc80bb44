import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dist_train.exposure.stage import Exposure, open_stage
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from dist_train.training.initialisation import init_head, new_network
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.importers.csv import shard_csv

QUICK = {"loss.name": "fe", "train.epochs": 1, "data.val": None}


def test_classes_with_the_same_id_keep_their_rows_and_new_ones_start_at_their_prior(
    learnt, job, tmp_path, capsys
):
    (tmp_path / "classes.txt").write_text("/m/03\nnew\n=1+1\n")
    (tmp_path / "labels.csv").write_text('image,label,value\n"=<b>""00000.jpg",new,1\n')
    shard_csv(learnt.images, tmp_path / "labels.csv", tmp_path / "set", tmp_path / "classes.txt")
    config = job.config({"model.weights": learnt.run})
    network = new_network(config, dataset := Dataset.open(tmp_path / "set"), torch.float32)
    with open_stage(dataset, config, World(), Stopwatch("")) as stage:
        init_head(network, stage, Exposure(), embedded=False)
    assert f"Classes that are new since {learnt.run}: new\n" in capsys.readouterr().out
    state = network.body.state_dict()
    for key, before in job.weights(learnt.run).items():
        found, expected = (
            (state[key][[0, 2]], before[[4, 0]]) if key.startswith("fc.") else (state[key], before)
        )
        assert torch.equal(found, expected)
    assert not state["fc.weight"][1].any()
    assert state["fc.bias"][1].sigmoid() == pytest.approx(2 / 152)


def test_a_run_of_another_model_is_refused_with_its_name(learnt, job):
    with pytest.raises(UserError, match=r"Add model\.name=test_resnet"):
        job.train(QUICK | {"model.weights": learnt.run, "model.name": "test_vit"})


def test_fine_tuning_begins_where_the_run_ended_and_outlives_it(learnt, job, tmp_path):
    shutil.copytree(learnt.run, tmp_path / "earlier")
    still = {"train.learning_rate": 1e-9, "train.head_learning_rate": 1e-9, "model.frozen": 1}
    changes = learnt.settings | still | {"model.weights": tmp_path / "earlier", "train.epochs": 1}
    changes |= {"run.dir": job.folder, "checkpoint.every_steps": 2}
    result = job.train(changes)
    assert result["map"] == pytest.approx(job.metrics(learnt.run)[-1]["map"], abs=0.01)
    shutil.rmtree(tmp_path / "earlier")
    (job.folder / "model.safetensors").unlink()
    assert job.train(changes) == result


@pytest.mark.parametrize("key", ["model.weights", "exposure.weights"])
def test_weights_that_change_under_a_run_are_refused(job, tiny, tmp_path, key):
    weights, file = load_file(tiny["exposure.weights"]), tmp_path / "start.safetensors"
    save_file(weights, file)
    job.train(QUICK | {key: file})
    save_file({name: value + 1 for name, value in weights.items()}, file)
    with pytest.raises(UserError, match=f"{key}=.* has changed"):
        job.train(QUICK | {key: file})
