// JSON values in localStorage and sessionStorage, which may be full or forbidden.

class Area {
  #name;

  /** @param {"localStorage" | "sessionStorage"} name */
  constructor(name) {
    this.#name = name;
  }

  /**
   * Returns the value, or null if there is none that can be read.
   * @param {string} key
   */
  read(key) {
    return this.#use((storage) => JSON.parse(storage.getItem(key) ?? "null"));
  }

  /**
   * Stores the value if there is room for it.
   * @param {string} key
   * @param {unknown} value
   */
  write(key, value) {
    this.#use((storage) => storage.setItem(key, JSON.stringify(value)));
  }

  /** @param {string} key */
  remove(key) {
    this.#use((storage) => storage.removeItem(key));
  }

  /**
   * Returns the keys that begin with `prefix`, in order.
   * @param {string} prefix
   */
  keys(prefix) {
    const all = this.#use((storage) => Object.keys(storage)) ?? [];
    return all.filter((key) => key.startsWith(prefix)).sort();
  }

  /** @param {string} prefix */
  removeAll(prefix) {
    for (const key of this.keys(prefix)) this.remove(key);
  }

  /**
   * @template T
   * @param {(storage: Storage) => T} work
   */
  #use(work) {
    try {
      return work(window[this.#name]);
    } catch {
      return null;
    }
  }
}

/** Shared by every tab. */
export const local = new Area("localStorage");
/** This tab's own. It outlasts a reload. */
export const session = new Area("sessionStorage");
