name: Report from a Mac
description: Something failed, was slow, or worked. The project has no Mac, so each report is new evidence.
body:
  - type: textarea
    id: doctor
    attributes:
      label: The doctor's report
      description: >-
        Run `mps-ports doctor --full` in the environment that you used, and paste the summary at its end, or all of it
        if it finds a problem. In a clone, put `python3 run.py` before it. It sends nothing anywhere.
      render: text
    validations:
      required: true
  - type: dropdown
    id: outcome
    attributes:
      label: What happened?
      options:
        - An error or a crash
        - Other results than on the CPU or CUDA
        - It was slow, or ran on the CPU
        - It worked
    validations:
      required: true
  - type: textarea
    id: program
    attributes:
      label: What did you run?
      description: The command or a short script. For someone else's program, give a link and its version.
      placeholder: mps-ports run --cuda train.py
  - type: textarea
    id: output
    attributes:
      label: What did it print?
      description: Include the whole traceback, and any warning from mps-ports.
      render: text
