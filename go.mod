module github.com/settle/settle

go 1.26.0
