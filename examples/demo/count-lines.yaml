name: count-lines
inputs:
  - {url: s3://lab/genomes/phage.fa, path: /inputs/phage.fa}
executors:
  - image: docker.io/library/busybox
    command: [wc, -l]
    stdin: /inputs/phage.fa
    stdout: /outputs/lines.txt
outputs:
  - {path: /outputs/lines.txt, url: s3://lab/counts/lines.txt}
