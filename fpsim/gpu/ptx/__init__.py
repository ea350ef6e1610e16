"""The front end for CUDA and Triton kernels, which it runs as PTX. Start with `loading.py`.

A source goes through `compiling/`, `parsing/` and `passes/` to become a `Kernel`. At a launch, `running/` decodes it
with the decoders in `instructions/`, and interprets it.
"""
