from verify_llama.cli import main

if __name__ == "__main__":
    main()
