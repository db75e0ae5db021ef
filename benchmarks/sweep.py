"""Process time for 8 seeds (64 on an accelerator) of 2,000 steps, with warm caches."""

import tempfile
from dataclasses import replace

import jax

from benchmarks.reporting import print_header, print_row
from benchmarks.timing import measure_in_subprocess, measure_launch
from benchmarks.workloads import VAE, Workload, get_data_flags, load_dataset

SEEDS, STEPS = range(8 if jax.default_backend() == "cpu" else 64), 2000


def train_numpyro_seeds(data_dir, seeds, cache_dir):
    """Trains each of `seeds` with one shared compiled loop, and evaluates its test ELBO."""
    from benchmarks.peers.numpyro_svi import NumPyro

    jax.config.update("jax_compilation_cache_dir", cache_dir)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    dataset, first_trainer = load_dataset(data_dir), None
    for seed in seeds:
        setup = first_trainer and first_trainer.workload.setup
        workload = Workload(replace(VAE, seed=seed), dataset, setup)
        trainer = NumPyro(workload)
        first_trainer = first_trainer or trainer
        trainer.train_block = first_trainer.train_block
        trainer.advance(STEPS)
        workload.setup.evaluator.elbo(trainer.get_params())


def compare_times(name, time_sweep, baselines):
    """Runs half of each baseline's seeds before the sweep and half after, to cancel drift."""
    first_half = {
        baseline: sum(map(time_run, halves[0]))
        for baseline, (time_run, halves) in baselines.items()
    }
    sweep_seconds = time_sweep()
    for baseline, (time_run, halves) in baselines.items():
        seconds = first_half[baseline] + sum(map(time_run, halves[1]))
        print_row(name, sweep_seconds, baseline, seconds, seconds / sweep_seconds)


def run_benchmark(data_dir):
    sweep_flag, halves = f"--sweep=seed={','.join(map(str, SEEDS))}", (SEEDS[::2], SEEDS[1::2])

    def create_timer(*flags):
        flags = *get_data_flags(data_dir), f"--steps={STEPS}", *flags
        return lambda flag: measure_launch(*flags, flag).seconds

    print_header("Workload", "Sweep, s", "Against", "s", "Gain")
    time_nvil = create_timer("--experiment=nvil")
    time_nvil("--seed=8"), time_nvil("--sweep=seed=8,9")
    sequential = {"sequential launches": (lambda seed: time_nvil(f"--seed={seed}"), halves)}
    compare_times("`nvil`", lambda: time_nvil(sweep_flag), sequential)

    time_vae = create_timer(
        "--experiment=vae", "--likelihood=bernoulli", "--num_samples=1", "--eval_particles=0"
    )
    with tempfile.TemporaryDirectory() as cache_dir:

        def time_numpyro(seeds):
            arguments = data_dir, list(seeds), cache_dir
            return measure_in_subprocess(train_numpyro_seeds, *arguments).seconds

        time_vae("--sweep=seed=8,9"), time_numpyro([8])
        baselines = {
            "NumPyro, a process per seed": (lambda seed: time_numpyro([seed]), halves),
            "NumPyro, one process": (time_numpyro, ([SEEDS], [])),
        }
        compare_times("784-400-20, K=1", lambda: time_vae(sweep_flag), baselines)
