# Squares each number in a task of its own, after a shell command of the caller's.
cwlVersion: v1.2
class: Workflow
requirements:
  ScatterFeatureRequirement: {}
inputs:
  numbers: int[]
  before: string
outputs:
  squares: {type: "File[]", outputSource: square/result}
steps:
  square:
    scatter: number
    in: {number: numbers, before: before}
    out: [result]
    run:
      class: CommandLineTool
      requirements:
        ResourceRequirement: {ramMin: 100, tmpdirMin: 10, outdirMin: 10}
      baseCommand: [sh, -ec, 'eval "$0"; expr "$1" "*" "$1"']
      inputs:
        before: {type: string, inputBinding: {position: 1}}
        number: {type: int, inputBinding: {position: 2}}
      stdout: square.txt
      outputs:
        result: stdout
