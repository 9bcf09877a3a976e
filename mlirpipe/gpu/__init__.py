"""The GPU target: schedules, lowering to NVVM and PTX, and the emulator."""
