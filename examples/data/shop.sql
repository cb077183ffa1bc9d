-- An invented shop, for examples/text2sql.toml.
CREATE TABLE products (id INTEGER, name TEXT, category TEXT, price REAL, stock INTEGER);
CREATE TABLE customers (id INTEGER, name TEXT, city TEXT, age INTEGER);
CREATE TABLE orders (id INTEGER, customer_id INTEGER, product_id INTEGER, quantity INTEGER);

INSERT INTO products VALUES
    (1, 'kettle', 'kitchen', 32.5, 14),
    (2, 'ladle', 'kitchen', 7.0, 40),
    (3, 'funnel', 'kitchen', 4.5, 0),
    (4, 'lantern', 'garden', 24.0, 9),
    (5, 'bucket', 'garden', 12.0, 25),
    (6, 'trowel', 'garden', 9.5, 0),
    (7, 'whistle', 'toys', 3.0, 60),
    (8, 'drum', 'toys', 18.0, 6),
    (9, 'teapot', 'kitchen', 27.0, 11);

INSERT INTO customers VALUES
    (1, 'Ada', 'Leeds', 36),
    (2, 'Bruno', 'Porto', 52),
    (3, 'Chen', 'Leeds', 24),
    (4, 'Dara', 'Cork', 41),
    (5, 'Emil', 'Porto', 29),
    (6, 'Farah', 'Leeds', 63),
    (7, 'Goran', 'Oslo', 19);

INSERT INTO orders VALUES
    (1, 1, 1, 1),
    (2, 1, 2, 4),
    (3, 2, 4, 2),
    (4, 3, 7, 10),
    (5, 4, 5, 3),
    (6, 4, 1, 1),
    (7, 5, 8, 1),
    (8, 6, 9, 2),
    (9, 6, 2, 6),
    (10, 1, 5, 2),
    (11, 2, 7, 5),
    (12, 3, 4, 1);
