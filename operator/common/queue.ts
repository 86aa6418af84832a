/** A FIFO queue with amortized O(1) `shift`. `Array.shift` copies a long array on every call. */
export class Queue<T> {
  #items: (T | undefined)[] = [];
  #head = 0;

  get size(): number {
    return this.#items.length - this.#head;
  }

  push(item: T): void {
    this.#items.push(item);
  }

  peek(): T | undefined {
    return this.#items[this.#head];
  }

  at(index: number): T | undefined {
    return this.#items[this.#head + index];
  }

  values(): T[] {
    return this.#items.slice(this.#head) as T[];
  }

  shift(): T | undefined {
    const item = this.peek();
    if (!this.size) return undefined;
    this.#items[this.#head++] = undefined;
    if (this.#head * 2 >= this.#items.length && this.#head >= 1024) {
      this.#items = this.#items.slice(this.#head);
      this.#head = 0;
    }
    return item;
  }
}
