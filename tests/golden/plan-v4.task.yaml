id: golden-1
volumes: [/data]
inputs:
  - {url: "s3://lab/genomes/hg38.fa", path: /ref/hg38.fa, type: FILE}
  - {url: "s3://lab/reads/", path: /data/reads, type: DIRECTORY}
  - {content: "depth=2\n", path: /settings.ini}
outputs:
  - {url: "s3://lab/results/run/", path: "/tes/output/*.vcf", path_prefix: /tes/output}
  - {url: "https://example.org/report", path: /tes/output/report.html, type: FILE}
executors:
  - {image: busybox, command: ["true"], stderr: /logs/stderr}
