"""python launch.py --experiment=NAME [flags]. With no flags it lists the experiments."""

from _mcvae_start import main

if __name__ == "__main__":
    main("experiments")
