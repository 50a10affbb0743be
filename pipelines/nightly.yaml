# One night of training. In the folder that has visits/ and leavers.txt:
#   beamfed apply nightly.yaml --set date=2026-01-31
parameters:
  date: null
  rounds: 50
steps:
  # With `explain`, this step trains nothing. It only checks the day's file for drift from the
  # last run's data, before the file gets into the store.
  - train:
      data: visits/${date}.csv
      client: user
      label: bought
      init-from: latest:runs/*
      on-drift: fail
      out: runs/${date}
      explain: true
  - partition:
      data: visits/${date}.csv
      client: user
      label: bought
      out: store
      append: true
  - forget:
      path: store
      clients: leavers.txt
  - train:
      data: store
      rounds: ${rounds}
      init-from: latest:runs/*
      out: runs/${date}
  - export:
      run: runs/${date}
      file: model.tflite
      require: test/accuracy>=0.8
      no-worse-than: latest:runs/*
      tolerance: 0.02
