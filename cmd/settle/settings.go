package main

import (
	"errors"
	"log/slog"

	"github.com/settle/settle/config"
	"github.com/settle/settle/transport"
)

func (a *app) load() (_ *config.Config, err error) {
	if a.config == nil {
		logger := slog.New(slog.NewTextHandler(a.log, &slog.HandlerOptions{Level: slog.LevelWarn}))
		a.config, err = config.Load(config.Options{File: a.file, Broker: a.brokerURL, Provision: a.provision, Logger: logger})
	}
	return a.config, err
}

func (a *app) connect() (transport.Transport, error) {
	settings, err := a.load()
	if err != nil || a.broker != nil {
		return a.broker, err
	}
	if a.broker, err = settings.Transport(); err != nil {
		return nil, err
	}
	if a.ownsBroker = true; a.broker.System() == "memory" {
		return nil, errors.New("a memory:// broker lives inside its worker's process, out of this command's reach; mount the console there")
	}
	return a.broker, nil
}

func (a *app) disconnect() {
	if a.ownsBroker {
		_ = a.broker.Close() // all that was sent has been confirmed
	}
}
