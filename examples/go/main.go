// One-task takes a TES task through tesferry's three services, and prints each verified output.
//
//	one-task -planner ADDR -transfer ADDR -verifier ADDR -workspace DIR -journal DIR TASK.json
//
// It stores the answer to each step before it takes the next. If a call breaks or the program is
// killed, the same command goes on from the last whole answer.
package main

import (
	"context"
	"flag"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/local"
	"google.golang.org/protobuf/encoding/protojson"

	pb "tesferry/gen/go/tesferry/v1"
)

func main() {
	planner := flag.String("planner", "", "the planner's `address`")
	transfer := flag.String("transfer", "", "the transfer service's `address`")
	verifier := flag.String("verifier", "", "the verifier's `address`")
	workspace := flag.String("workspace", "", "the task's `directory`, which the transfer service also sees")
	stored := flag.String("journal", "", "a private `directory` for this task's answers")
	flag.Parse()
	log.SetFlags(0)
	if flag.NFlag() != 5 || flag.NArg() != 1 {
		flag.Usage()
		log.Fatal("Give every flag, and one task file.")
	}

	task, err := readTask(flag.Arg(0))
	if err != nil {
		log.Fatal(err)
	}
	f := frontend{
		planner:   pb.NewPlannerClient(dial(*planner)),
		transfer:  pb.NewTransferClient(dial(*transfer)),
		verifier:  pb.NewVerifierClient(dial(*verifier)),
		workspace: *workspace,
		journal:   journal(*stored),
	}
	if err := f.run(context.Background(), task); err != nil {
		log.Fatal(err)
	}
}

func readTask(path string) (*pb.Task, error) {
	document, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	task := &pb.Task{}
	// Workflow engines send fields of their own.
	return task, protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(document, task)
}

// dial reaches a service on this machine, and makes calls wait until it is up. For a service
// elsewhere, use credentials.NewTLS.
func dial(address string) *grpc.ClientConn {
	connection, err := grpc.Dial(address,
		grpc.WithTransportCredentials(local.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	if err != nil {
		log.Fatal(err)
	}
	return connection
}
