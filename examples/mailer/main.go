// Mailer sends emails from a RabbitMQ queue through a rate-limited HTTP API, and keeps
// its records in MySQL with GORM.
//
// Another team owns the queue, which is classic, and its dead-letter exchange. In this directory:
//
//	export RABBITMQ_URL=amqp://... MAIL_API=https://... MYSQL_DSN='user:password@tcp(host)/mail?parseTime=true'
//	go run .
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"gorm.io/driver/mysql"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/logger"

	"github.com/settle/settle/config"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/worker"
)

type email struct {
	To      string `json:"to"`
	Subject string `json:"subject"`
	Text    string `json:"text"`
}

// An optOut is an address that wants no mail.
type optOut struct {
	Address string `gorm:"primaryKey;size:254"`
}

// A delivery is an email that the API accepted.
type delivery struct {
	Token     string `gorm:"primaryKey;size:36"`
	Address   string
	CreatedAt time.Time
}

type mailer struct {
	db  *gorm.DB
	api string
}

func (m mailer) send(ctx context.Context, e email) error {
	db := m.db.WithContext(ctx)
	var optOuts int64
	if err := db.Model(&optOut{}).Where("address = ?", e.To).Count(&optOuts).Error; err != nil {
		return err
	}
	if optOuts > 0 {
		return handler.Discard("OptedOut")
	}
	// The token is the same on every attempt, so the API can drop a repeat after a crash.
	token := idempotency.KeyFrom(ctx).Token()
	if err := post(ctx, m.api, token, e); err != nil {
		return err
	}
	return db.Clauses(clause.OnConflict{DoNothing: true}).Create(&delivery{Token: token, Address: e.To}).Error
}

func run(ctx context.Context) error {
	api := os.Getenv("MAIL_API")
	if !strings.HasPrefix(api, "http") { // or every email would fail, and be dead-lettered
		return errors.New("set MAIL_API to the mail API's URL, such as https://mail.example.com")
	}
	db, err := gorm.Open(mysql.Open(os.Getenv("MYSQL_DSN")), &gorm.Config{Logger: logger.Discard})
	if err != nil {
		return err
	}
	pool, err := db.DB()
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := db.AutoMigrate(&optOut{}, &delivery{}); err != nil {
		return err
	}
	store, err := sqldb.New(ctx, pool, sqldb.Config{}) // shares GORM's pool
	if err != nil {
		return err
	}
	defer store.Close()

	w, err := config.Open(ctx, config.Options{Store: store, Defaults: config.Defaults{File: "settle.yaml"}})
	if err != nil {
		return err
	}
	m := mailer{db: db, api: api}
	// Claim holds no transaction open while the API is called.
	w.Handle(worker.Consumer{Source: "emails", Idempotency: idempotency.Claim}, handler.JSON(m.send))
	return w.Run(ctx)
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx); err != nil {
		log.Fatal(err)
	}
}
