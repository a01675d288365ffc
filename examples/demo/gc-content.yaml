name: gc-content
inputs:
  - {url: s3://lab/genomes/phage.fa, path: /inputs/phage.fa}
  - {url: s3://lab/scripts/gc.awk, path: /inputs/gc.awk}
executors:
  - image: docker.io/library/busybox
    command: [awk, -f, gc.awk, phage.fa]
    workdir: /inputs
    stdout: /outputs/gc.txt
outputs:
  - {path: /outputs/gc.txt, url: s3://lab/results/gc.txt}
