name: gc-content
inputs:
  - url: s3://lab/genomes/phage.fa
    path: /inputs/phage.fa
executors:
  - image: busybox
    command:
      - awk
      - '!/^>/ { all += length($0); gc += gsub(/[GC]/, "") } END { printf "GC %.1f%%\n", 100 * gc / all }'
    stdin: /inputs/phage.fa
    stdout: /tes/output/gc.txt
outputs:
  - path: /tes/output/gc.txt
    url: s3://lab/results/gc.txt
