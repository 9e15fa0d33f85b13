create table customers (
  id text primary key,
  name text not null
);

create table stock (
  id text primary key,
  units bigint not null
);
