package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"

	"google.golang.org/protobuf/proto"

	pb "tesferry/gen/go/tesferry/v1"
)

type frontend struct {
	planner   pb.PlannerClient
	transfer  pb.TransferClient
	verifier  pb.VerifierClient
	workspace string
	journal   journal
}

// run takes whichever steps the journal has no answer to. Every call is safe to repeat, staging
// because it is stored before an executor starts.
func (f frontend) run(ctx context.Context, task *pb.Task) error {
	plan, err := once(f.journal, "plan", func() ([]*pb.PlanResponse, error) {
		return exchange[*pb.PlanResponse](ctx, f.planner.Plan, []*pb.PlanRequest{{Task: task}})
	})
	if err != nil {
		return err
	}
	_, err = once(f.journal, "stage", func() ([]*pb.StageInputsResponse, error) {
		return f.stage(ctx, plan)
	})
	if err != nil {
		return err
	}
	failed, err := f.execute(task.Executors)
	if err != nil {
		return err
	}
	published, err := once(f.journal, "publish", func() ([]*pb.PublishOutputsResponse, error) {
		return f.publish(ctx, plan, failed)
	})
	if err != nil {
		return err
	}
	verified, err := once(f.journal, "verify", func() ([]*pb.VerifyResponse, error) {
		return f.verify(ctx, published)
	})
	if err != nil {
		return err
	}
	if err := report(verified); err != nil {
		return err // The workspace stays, since it may hold the only copy of an output.
	}
	removal := &pb.RemoveWorkspaceRequest{TaskId: task.Id, Workspace: f.workspace}
	if _, err := f.transfer.RemoveWorkspace(ctx, removal); err != nil {
		return err
	}
	if failed {
		return errors.New("an executor failed")
	}
	return nil
}

// stage passes the plan on in the planner's own parts, so a large one needs no merging.
func (f frontend) stage(ctx context.Context, plan []*pb.PlanResponse) ([]*pb.StageInputsResponse, error) {
	var requests []*pb.StageInputsRequest
	for _, part := range plan {
		requests = append(requests, &pb.StageInputsRequest{
			Plan: part.Plan, More: part.More, Workspace: f.workspace,
		})
	}
	responses, err := exchange[*pb.StageInputsResponse](ctx, f.transfer.StageInputs, requests)
	if err != nil {
		return nil, err
	}
	for _, response := range responses {
		for _, result := range response.Results {
			warn(result.Warning, result.Failure.GetMessage())
		}
	}
	if summary := last(responses).GetSummary(); summary == nil || summary.FailureCount > 0 {
		return nil, errors.New("not every input is in place")
	}
	return responses, nil
}

// execute runs executors on this machine, in the workspace, until one fails. A real frontend
// starts containers with the plan's mounts. An executor that was interrupted starts again.
func (f frontend) execute(executors []*pb.Executor) (failed bool, err error) {
	for index, executor := range executors {
		logs, err := once(f.journal, fmt.Sprint("executor-", index), func() ([]*pb.ExecutorLog, error) {
			command := exec.Command(executor.Command[0], executor.Command[1:]...)
			command.Dir, command.Stdout, command.Stderr = f.workspace, os.Stderr, os.Stderr
			if err := command.Run(); command.ProcessState == nil {
				return nil, err // It never started.
			}
			code := int32(command.ProcessState.ExitCode())
			return []*pb.ExecutorLog{{ExitCode: proto.Int32(code)}}, nil
		})
		if err != nil {
			return false, err
		}
		if last(logs).GetExitCode() != 0 && !executor.IgnoreError {
			return true, nil
		}
	}
	return false, nil
}

// publish goes on past a file's failure: the summary counts it, so the verifier fails the task.
func (f frontend) publish(ctx context.Context, plan []*pb.PlanResponse, failed bool) ([]*pb.PublishOutputsResponse, error) {
	var requests []*pb.PublishOutputsRequest
	for _, part := range plan {
		requests = append(requests, &pb.PublishOutputsRequest{
			Plan: part.Plan, More: part.More, Workspace: f.workspace, ExecutorFailed: failed,
		})
	}
	return exchange[*pb.PublishOutputsResponse](ctx, f.transfer.PublishOutputs, requests)
}

// verify sends one request for each of publish's responses, which keeps every one small enough.
func (f frontend) verify(ctx context.Context, published []*pb.PublishOutputsResponse) ([]*pb.VerifyResponse, error) {
	var requests []*pb.VerifyRequest
	for _, response := range published {
		request := &pb.VerifyRequest{Summary: response.Summary}
		for _, result := range response.Results {
			warn(result.Warning, result.Failure.GetMessage())
			if result.Receipt != nil {
				request.Receipts = append(request.Receipts, result.Receipt)
			}
		}
		requests = append(requests, request)
	}
	return exchange[*pb.VerifyResponse](ctx, f.verifier.Verify, requests)
}

// report prints the verified files. Only the task's verdict says that they are all of them.
func report(verified []*pb.VerifyResponse) error {
	for _, response := range verified {
		warn(response.Warnings...)
		for _, verdict := range response.Verdicts {
			if verdict.Failure != nil {
				warn(verdict.Failure.Message)
			} else {
				fmt.Println(verdict.Url, verdict.Evidence)
			}
		}
	}
	if verdict := last(verified).GetTaskVerdict(); !verdict.GetComplete() {
		return fmt.Errorf("the task is not complete: %s", verdict.GetFailure().GetMessage())
	}
	return nil
}

func warn(messages ...string) {
	for _, message := range messages {
		if message != "" {
			log.Print(message)
		}
	}
}
