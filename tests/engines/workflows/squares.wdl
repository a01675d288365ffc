version 1.0

# Squares the numbers below `width`, one to a task, and adds them up.
workflow squares {
  input {
    Int width
    String image = "localhost/tesferry-test"
    # Shell commands: the first runs in every square, and the second after the sum.
    String before = "true"
    String after = "true"
  }

  scatter (number in range(width)) {
    call square { input: number = number, image = image, before = before }
  }
  call add { input: parts = square.result, image = image, after = after }

  output {
    Int total = add.total
  }
}

task square {
  input {
    Int number
    String image
    String before
  }
  command <<<
    set -e
    number=~{number}
    ~{before}
    echo $((number * number)) >square.txt
  >>>
  runtime {
    docker: image
    memory: "100 MB"
  }
  output {
    File result = "square.txt"
  }
}

task add {
  input {
    Array[File] parts
    String image
    String after
  }
  command <<<
    set -e
    sum=0
    for part in $(cat ~{sep=" " parts}); do sum=$((sum + part)); done
    echo $sum >total.txt
    touch extra
    ~{after}
  >>>
  runtime {
    docker: image
    memory: "100 MB"
  }
  output {
    Int total = read_int("total.txt")
    File extra = "extra"
  }
}
