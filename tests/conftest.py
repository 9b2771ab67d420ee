"""These tests drive the template's folder in place, through the generated project's harness."""

import re
import shutil
from pathlib import Path

import pytest

from tests import harness  # It sets the environment before any library reads it.

# Exports and adapters import these, which would take seconds in each command.
SLOW_IMPORTS = [
    "networkx",
    "onnxscript.optimizer",
    "onnxruntime",
    "peft",
    "rouge_score.rouge_scorer",
]
SLOW_IMPORTS += ["torch.onnx._internal.exporter._compat", "torch.utils.tensorboard"]
SLOW_IMPORTS += ["kindling_project.engine.training.sharding", "torch._dynamo"]
harness.SERVER.set_forkserver_preload([*harness.PRELOADED, *SLOW_IMPORTS, "buckets", "warm_up"])


#: The tests that `make test` leaves to `make test-slow`, so that it stays within a quarter of an
#: hour. Most are further cases of a test that it does run.
SLOW = (
    r"test_a_stored_run_.*format 2-(?!custom|stopped)",
    r"test_an_export_answers_as_the_moved_run_does\[(?!tabular|causal)",
    r"test_experiments.*(two_parts|predict_gives).*\[(?!custom|tabular|causal)",
    r"test_guides.*(tickets|own_files|own_model)",
    r"test_a_project_holds_only.*\[(masked|seq2seq|token|audio|image_text|forecasting)",
    r"test_sigkill_(at_random|changes_no_bit\[in saves)",
    r"test_no_process_outlives_a_dead_one\[5:0",
    r"test_grouped_folds_over_two_seeds",
    r"test_(a_torchrun_restart|two_torchrun_agents|spawned_ranks|a_sweep_on_two_devices)",
    r"test_(what_rebuilds_the_encoding|the_function_runs_again|two_jobs_on_a_cold_cache)",
    r"test_(checkpoints_load_with_and_without_compilation|a_killed_search|layer_decay_and)",
    r"test_(a_breakpoint|the_template_and_a_project_work_from|a_model_cards_scores)",
    r"test_cruft_updates_a_project_of_the_first_release\[own_model",
    r"test_one_two_and_three_processes_agree\[balanced",
    r"test_(porting|assistant|the_notebook_runs|two_nodes_of_two_ranks|an_encoder_trains_its_head)",
    r"test_(four_bits_compute|settings_are_ranked|frozen_parameters_stay|an_edit_to_a_helper)",
    r"test_(sigkill_changes_no_bit|no_process_outlives_a_dead_one\[5:1:raise|fsdp_matches_ddp)",
    r"test_each_row_is_in_one_lane.*(-[12]|csv-0|gz-0)\]",
    r"test_the_answers_are_those_of_predict\[(?!text_class|tabular|custom|segm|forecasting)",
    r"test_an_epoch_compiles_whole.*\[(?!custom|tabular|causal|text_class)",
    r"test_a_project_holds_only.*\[(object|preference|speech|text_emb|image_class)",
    r"test_(a_callback_with_state_resumes|hugging_face|a_sharded_run_equals_one_device)",
    r"test_(every_command_takes_addresses|the_seed_moves_no_row|an_answer_that_needs_both)",
    r"test_two_processes_give_the_scores_of_one\[(?!custom|causal|text_|object|image_class)",
    r"test_ranks_workers_accumulation_and_a_resume.*\[datasets",
    r"test_sentence_transformers_loads.*\[(mean|lasttoken)",
    r"test_a_loader_gives_one_result.*\[two",
    r"test_token_losses_are_the_same.*\[(Masked|Tagged)",
    r"test_predict_and_evaluate_count.*\[(masked|seq2seq)",
    r"test_(the_record_names_a_rank.*\[SIGSTOP|resuming_on_other_devices.*\[null)",
    r"test_(muon_trains|mixed_images_are_the_same|a_plateau_schedule_follows|three_years_of)",
    r"test_(an_exported_regression|the_reports_say_where|a_number_is_learnt_from_the_second)",
    r"\[(mlflow|wandb)\]",
    r"test_the_gpu_(check_passes_on_a_cpu\[causal_lm|benchmark_runs_on_a_cpu\[bert)",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(re.search(pattern, item.nodeid) for pattern in SLOW):
            item.add_marker("slow")


@pytest.fixture
def lab(tmp_path):
    """A folder with a researcher's own code in it. probes.py reports what it is given."""
    for name in ("probes.py", "ordinary.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    return tmp_path
