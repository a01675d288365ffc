package main

import (
	"context"
	"io"

	"google.golang.org/grpc"
)

// stream is the client's end of a call that streams both ways.
type stream[Request, Response any] interface {
	Send(Request) error
	CloseSend() error
	Recv() (Response, error)
}

// exchange makes one call, and returns its responses only if it ends with OK.
func exchange[Response, Request any, Stream stream[Request, Response]](
	ctx context.Context,
	open func(context.Context, ...grpc.CallOption) (Stream, error),
	requests []Request,
) ([]Response, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	call, err := open(ctx)
	if err != nil {
		return nil, err
	}
	// Sending beside receiving means that neither end can stall on a full buffer.
	go func() {
		defer call.CloseSend()
		for _, request := range requests {
			if call.Send(request) != nil {
				return // Recv reports the cause.
			}
		}
	}()
	var responses []Response
	for {
		response, err := call.Recv()
		if err == io.EOF {
			return responses, nil
		} else if err != nil {
			return nil, err
		}
		responses = append(responses, response)
	}
}

// last is the final message, or nil if there is none.
func last[Message any](messages []*Message) *Message {
	if len(messages) == 0 {
		return nil
	}
	return messages[len(messages)-1]
}
