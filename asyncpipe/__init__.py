"""Fast, exactly resumable data loading on asyncio."""
