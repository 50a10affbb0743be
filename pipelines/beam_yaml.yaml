# A pipeline in Beam YAML. Install Beam's extra `yaml`, and run it with:
#   python -m apache_beam.yaml.main --yaml_pipeline_file=pipelines/beam_yaml.yaml --runner=FnApiRunner
providers:
  - type: python
    config: {}
    transforms:
      WriteToStore: beamfed.beam_yaml.WriteToStore
      Train: beamfed.beam_yaml.Train

pipeline:
  type: chain
  transforms:
    - type: ReadFromAvro
      config: {path: visits/*.avro}
    - type: WriteToStore
      config: {out: stores/visits, client: user, label: bought}
    - type: Train
      config: {out: runs/visits, algorithm: fedadam, model: linear, rounds: 3, cohort: 6}
    - type: WriteToAvro
      config: {path: metrics.avro}
