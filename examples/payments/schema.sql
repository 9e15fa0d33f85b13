create table accounts (
  id text primary key,
  balance bigint not null default 0
);

create table entries (
  id bigint generated always as identity primary key,
  payment text not null,
  account text not null references accounts,
  cents bigint not null,
  balance bigint not null
);
