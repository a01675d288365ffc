package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"

	"google.golang.org/protobuf/proto"
)

// journal is a directory with a file for each finished step. It stands in for a database, and
// outlives this process, but not a loss of power.
type journal string

// once returns the stored answer to a step. If there is none, it takes the step and stores that.
func once[M proto.Message](j journal, name string, step func() ([]M, error)) ([]M, error) {
	path := filepath.Join(string(j), name)
	if answer, err := load[M](path); !errors.Is(err, fs.ErrNotExist) {
		return answer, err
	}
	log.Print("starting ", name)
	answer, err := step()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return answer, store(path, answer)
}

// store writes all of the messages or none. The binary form keeps fields that these stubs lack.
func store[M proto.Message](path string, messages []M) (err error) {
	encoded := make([][]byte, len(messages))
	for i, message := range messages {
		if encoded[i], err = proto.Marshal(message); err != nil {
			return err
		}
	}
	data, err := json.Marshal(encoded)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func load[M proto.Message](path string) ([]M, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var encoded [][]byte
	if err := json.Unmarshal(data, &encoded); err != nil {
		return nil, err
	}
	messages := make([]M, len(encoded))
	for i, bytes := range encoded {
		messages[i] = messages[i].ProtoReflect().New().Interface().(M)
		if err := proto.Unmarshal(bytes, messages[i]); err != nil {
			return nil, err
		}
	}
	return messages, nil
}
